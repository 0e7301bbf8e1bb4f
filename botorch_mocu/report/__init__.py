"""What is shown of a campaign: its status, its answers in words, an HTML page and a marked copy."""
