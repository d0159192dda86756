//! What engines expect on the wire.
