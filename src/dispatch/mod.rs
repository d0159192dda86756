//! One request's life: legs, deadlines, retries and the relay.
