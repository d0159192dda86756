//! Requests through the router, in good weather and bad.
