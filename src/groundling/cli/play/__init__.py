"""`groundling play`: teach a Follower, or annotate episodes, in a browser."""
