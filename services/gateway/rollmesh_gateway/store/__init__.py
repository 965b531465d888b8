"""Where the calls' tokens and logprobs are kept."""
