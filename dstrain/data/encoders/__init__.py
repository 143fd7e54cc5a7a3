"""An encoder turns a task's rows into examples: it tokenises, masks and truncates them."""
