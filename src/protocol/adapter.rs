//! LoRA adapters on SGLang. It lists an adapter as `sql`, but answers that name with the base model:
//! only `base:sql` in `model`, or `sql` in `lora_path`, applies the adapter, and not on every route.

use std::borrow::Cow;

use super::{Route, Sequence, Task};
use crate::wire::{Edits, Json, quoted};

/// A base model's own name may hold colons, as in `s3://models/m:sql`.
const MAX_COLONS: usize = 4;

impl Route {
    /// Whether SGLang would answer with the base model here, however an adapter is named.
    /// Only its latest versions apply one to a score.
    pub fn ignores_sglang_adapters(self) -> bool {
        matches!(
            self,
            Self::Responses | Self::OneLeg(_, Task::Score | Task::Transcribe)
        )
    }

    fn reads_lora_path(self) -> bool {
        matches!(
            self,
            Self::Chat | Self::Completions | Self::Generate | Self::OneLeg(_, Task::Embed)
        )
    }
}

impl Sequence {
    /// The model that the request asks for, by the name under which engines list it.
    /// `is_adapter(name, base)` says whether SGLang has such an adapter, of that base if one is given.
    pub fn model(&self, is_adapter: impl Fn(&str, Option<&str>) -> bool) -> Option<Cow<'_, str>> {
        let named = self.named_model();
        let name = named.as_deref().unwrap_or_default();
        for (colon, _) in name.match_indices(':').take(MAX_COLONS) {
            let (base, adapter) = (&name[..colon], &name[colon + 1..]);
            if is_adapter(adapter, Some(base)) {
                return Some(adapter.to_owned().into());
            }
        }
        let adapter = self.lora_path().and_then(Json::as_str);
        adapter
            .filter(|adapter| is_adapter(adapter, named.as_deref()))
            .or(named)
    }

    /// `overrides`, and what makes one engine apply `model`, which [`Self::model`] gave.
    /// `sglang_base` is its base model, if it is an adapter and the engine is SGLang.
    pub fn addressed(&self, model: &str, sglang_base: Option<&str>, overrides: Edits) -> Edits {
        let named = self.named_model();
        let Some(base) = sglang_base else {
            // Other engines know an adapter only by its listed name.
            return match named {
                Some(named) if named != model => overrides.set("model", quoted(model)),
                _ => overrides,
            };
        };
        // SGLang would split any colon in `model`, which `/generate` alone does not read.
        let is_split =
            self.route() != Route::Generate && named.is_some_and(|named| named.contains(':'));
        if is_split || !self.route().reads_lora_path() {
            overrides.set("model", quoted(&format!("{base}:{model}")))
        } else if self.lora_path().is_none() {
            // Unlike a new `model`, this leaves the client's own name in the answer.
            overrides.set("lora_path", quoted(model))
        } else {
            overrides
        }
    }

    /// The same request for another model.
    pub fn for_model(&self, model: &str) -> Self {
        self.edited(&Edits::default().set("model", quoted(model)))
    }

    pub fn named_model(&self) -> Option<Cow<'_, str>> {
        self.get("model")?.as_str().filter(|name| !name.is_empty())
    }

    fn lora_path(&self) -> Option<Json<'_>> {
        self.get("lora_path")
            .filter(|path| self.route().reads_lora_path() && !path.is_blank())
    }
}
