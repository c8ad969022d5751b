"""Conversations: messages, tool calls, and what a chat template makes of them. Nothing here needs torch."""
