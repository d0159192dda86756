//! Each protocol against what its engine expects, and the readers against real replies.
