"""The functions that users call. Each reads its arguments, and hands the work on."""
