"""`make soak`: a long mixed load on a real server, with every reply checked."""
