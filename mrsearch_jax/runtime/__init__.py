"""What every command stands on: hosts, signals, threads, paths, downloads, progress and the guard on user code."""
