"""OpenAI's chat and completions API, with the extras that vLLM and SGLang users expect."""
