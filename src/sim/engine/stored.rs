//! The Responses API's stored state, which lives in one engine only.

use std::collections::VecDeque;

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{failure::Failure, prompt::Transcript};

const MOST_RESPONSES: usize = 256;

struct Stored {
    response: Value,
    /// The conversation, with the answer.
    transcript: Transcript,
}

#[derive(Default)]
pub(super) struct StoredResponses(Mutex<VecDeque<Stored>>);

impl StoredResponses {
    /// Adds a response or replaces it, unless it was cancelled.
    pub fn keep(&self, response: Value, transcript: Transcript) {
        let mut all = self.0.lock();
        let same = |stored: &&mut Stored| stored.response["id"] == response["id"];
        match all.iter_mut().find(same) {
            Some(stored) if stored.response["status"] == "cancelled" => {}
            Some(stored) => {
                *stored = Stored {
                    response,
                    transcript,
                }
            }
            None => all.push_front(Stored {
                response,
                transcript,
            }),
        }
        all.truncate(MOST_RESPONSES);
    }

    fn with<R>(&self, id: &str, read: impl FnOnce(&mut Stored) -> R) -> Result<R, Failure> {
        let mut all = self.0.lock();
        let stored = all.iter_mut().find(|stored| stored.response["id"] == id);
        let missing = || Failure::not_found(format!("Response with id '{id}' not found."));
        stored.map(read).ok_or_else(missing)
    }

    pub fn get(&self, id: &str) -> Result<Value, Failure> {
        self.with(id, |stored| stored.response.clone())
    }

    pub fn cancel(&self, id: &str) -> Result<Value, Failure> {
        self.with(id, |stored| {
            if stored.response["status"] != "queued" {
                return Err(Failure::bad_request("Cannot cancel a finished response."));
            }
            stored.response["status"] = json!("cancelled");
            Ok(stored.response.clone())
        })?
    }

    /// The conversation that a request continues, which is empty without `previous_response_id`.
    pub fn history(&self, body: &Value) -> Result<Transcript, Failure> {
        match body["previous_response_id"].as_str() {
            Some(id) => self.with(id, |stored| stored.transcript.clone()),
            None => Ok(Transcript::default()),
        }
    }
}
