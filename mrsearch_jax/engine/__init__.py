"""The inference engine: continuous batching over a paged KV cache. It handles tokens, and knows nothing of search."""
