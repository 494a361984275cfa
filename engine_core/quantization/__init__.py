"""Each weight format has one linear method, which reads, slices and widens its weights."""
