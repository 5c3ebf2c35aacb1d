"""The gateway: OpenAI's JSON on one side, and padded buffers on the other."""
