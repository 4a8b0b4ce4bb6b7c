"""What a rule consists of: settings, slots, dialects and a name."""
