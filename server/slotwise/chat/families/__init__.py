"""How each family of models lays out a reply, and which family a template belongs to."""
