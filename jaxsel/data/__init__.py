"""From a user's file or table to typed columns."""
