"""From prompt text to token ids, with clients' text kept apart from markup."""
