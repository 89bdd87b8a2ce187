"""Every call into llama.cpp. Arguments are checked here, so no caller can abort the process."""
