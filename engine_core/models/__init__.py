"""Each architecture is a short file, whose `decoder_layer` lists the blocks of one layer."""
