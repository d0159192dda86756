//! Reads a batch of KV events from msgpack. An event is a map, or in older engines an array.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{self, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use twox_hash::XxHash3_64;

use super::{CacheEvent, SessionTag, Tier};

const MAX_DEPTH: usize = 16;
const MAX_BLOCK_TOKENS: u64 = 1 << 20;

/// The fields of the array layout, after the event's type.
const STORED_FIELDS: [&str; 10] = [
    "block_hashes",
    "parent_block_hash",
    "token_ids",
    "block_size",
    "lora_id",
    "medium",
    "lora_name",
    "extra_keys",
    "group_idx",
    "kv_cache_spec_kind",
];
const REMOVED_FIELDS: [&str; 3] = ["block_hashes", "medium", "group_idx"];

/// It says no more, because a parser's message could quote a prompt's token ids.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the message is not a batch of KV events")]
pub struct MalformedBatch;

/// One for each stream, since only a store says what kind of attention its group has.
#[derive(Debug, Default)]
pub struct BatchDecoder {
    /// Other groups repeat its hashes, and may skip blocks.
    full_attention_group: Option<u64>,
}

impl BatchDecoder {
    /// Leaves out events of unknown types, tiers and owners, and those of other groups.
    pub fn decode(&mut self, payload: &[u8]) -> Result<Vec<CacheEvent>, MalformedBatch> {
        let mut reader = rmp_serde::Deserializer::from_read_ref(payload);
        reader.set_max_depth(MAX_DEPTH);
        let mut events = Vec::new();
        let batch = Batch(|fields| events.extend(self.event(fields)));
        (&mut reader)
            .deserialize_seq(batch)
            .map_err(|_| MalformedBatch)?;
        Ok(events)
    }

    fn event(&mut self, fields: Fields<'_>) -> Option<CacheEvent> {
        if fields.kind == "AllBlocksCleared" {
            return Some(CacheEvent::Cleared);
        }
        let is_full = |kind: &str| kind.ends_with("full_attention") || kind == "mla_attention";
        if fields.is_foreign || fields.blocks.is_empty() || !fields.attention.is_none_or(is_full) {
            return None;
        }
        let tier = tier_of(fields.medium.unwrap_or("GPU"))?;
        if (fields.kind, tier) == ("BlockStored", Tier::Gpu) {
            self.full_attention_group = self.full_attention_group.or(fields.group);
        }
        let groups = fields.group.zip(self.full_attention_group);
        if groups.is_some_and(|(own, followed)| own != followed) {
            return None;
        }
        let blocks = fields.blocks;
        match fields.kind {
            "BlockStored" => Some(CacheEvent::Stored {
                blocks,
                parent: fields.parent,
                block_tokens: fields.block_tokens.clamp(1, MAX_BLOCK_TOKENS) as u32,
                tier,
                session: fields.session.map(|id| SessionTag::of(id.as_bytes())),
            }),
            _ => Some(CacheEvent::Removed { blocks, tier }),
        }
    }
}

fn tier_of(medium: &str) -> Option<Tier> {
    let names = [
        ("GPU", Tier::Gpu),
        ("CPU", Tier::Host),
        ("CPU_PINNED", Tier::Host),
        ("DISK", Tier::Disk),
        ("STORAGE", Tier::Disk),
        ("EXTERNAL", Tier::Disk),
    ];
    let mut names = names.into_iter();
    names.find_map(|(name, tier)| name.eq_ignore_ascii_case(medium).then_some(tier))
}

/// `[timestamp, events, rank]`. Each event is handed on as soon as it is read.
struct Batch<F>(F);

impl<'de, F: FnMut(Fields<'de>)> Visitor<'de> for Batch<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a batch")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut batch: A) -> Result<(), A::Error> {
        batch.next_element::<f64>()?;
        let events = batch.next_element_seed(Events(self.0))?;
        while batch.next_element::<IgnoredAny>()?.is_some() {}
        events.ok_or_else(|| de::Error::missing_field("events"))
    }
}

struct Events<F>(F);

impl<'de, F: FnMut(Fields<'de>)> de::DeserializeSeed<'de> for Events<F> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        input.deserialize_seq(self)
    }
}

impl<'de, F: FnMut(Fields<'de>)> Visitor<'de> for Events<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of events")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut events: A) -> Result<(), A::Error> {
        while let Some(fields) = events.next_element()? {
            (self.0)(fields);
        }
        Ok(())
    }
}

#[derive(Default)]
struct Fields<'a> {
    kind: &'a str,
    blocks: Vec<u64>,
    parent: Option<u64>,
    block_tokens: u64,
    medium: Option<&'a str>,
    group: Option<u64>,
    attention: Option<&'a str>,
    session: Option<&'a str>,
    /// The blocks are on another machine, or belong to a store that Baton does not know.
    is_foreign: bool,
}

impl<'a> Fields<'a> {
    fn is_about_blocks(&self) -> bool {
        matches!(self.kind, "BlockStored" | "BlockRemoved")
    }

    fn set(&mut self, name: &str, value: Scalar<'a>) {
        match name {
            "type" => self.kind = value.text().unwrap_or_default(),
            "parent_block_hash" => self.parent = value.hash(),
            "block_size" => self.block_tokens = value.number().unwrap_or(0),
            "medium" => self.medium = value.text(),
            "group_idx" => self.group = value.number(),
            "kv_cache_spec_kind" => self.attention = value.text(),
            "session_id" => self.session = value.text(),
            "locality" => self.is_foreign |= value.text() == Some("REMOTE"),
            "ownership" => self.is_foreign |= value.text().is_some(),
            _ => {}
        }
    }

    /// Keys may come in any order, so the hashes are read unless the type is known to be another.
    fn wants_hashes(&self, name: &str) -> bool {
        name == "block_hashes" && (self.kind.is_empty() || self.is_about_blocks())
    }

    fn finish(mut self) -> Self {
        self.is_foreign |= !self.is_about_blocks();
        self
    }
}

impl<'de> Deserialize<'de> for Fields<'de> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Fields<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an event")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut event: A) -> Result<Self, A::Error> {
        while let Some(name) = event.next_key::<&str>()? {
            match self.wants_hashes(name) {
                true => self.blocks = hashes(event.next_value()?),
                false => self.set(name, event.next_value()?),
            }
        }
        Ok(self.finish())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut event: A) -> Result<Self, A::Error> {
        self.kind = event.next_element()?.unwrap_or_default();
        let names: &[&str] = match self.kind {
            "BlockStored" => &STORED_FIELDS,
            "BlockRemoved" => &REMOVED_FIELDS,
            _ => &[],
        };
        for name in names {
            if self.wants_hashes(name) {
                self.blocks = hashes(event.next_element()?.unwrap_or_default());
            } else if let Some(value) = event.next_element()? {
                self.set(name, value);
            }
        }
        while event.next_element::<IgnoredAny>()?.is_some() {}
        Ok(self.finish())
    }
}

struct BlockHash(u64);

fn hashes(blocks: Vec<BlockHash>) -> Vec<u64> {
    blocks.into_iter().map(|block| block.0).collect()
}

impl<'de> Deserialize<'de> for BlockHash {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let hash = Scalar::deserialize(input)?.hash();
        hash.map(Self).ok_or_else(|| de::Error::custom("no hash"))
    }
}

/// Any value. A list or a map, such as `token_ids`, is skipped.
#[derive(Clone, Copy)]
enum Scalar<'a> {
    /// SGLang's hashes are signed.
    Number(u64),
    Text(&'a str),
    Bytes(&'a [u8]),
    Other,
}

impl<'a> Scalar<'a> {
    fn number(self) -> Option<u64> {
        match self {
            Self::Number(number) => Some(number),
            _ => None,
        }
    }

    fn text(self) -> Option<&'a str> {
        match self {
            Self::Text(text) => Some(text),
            _ => None,
        }
    }

    fn hash(self) -> Option<u64> {
        match self {
            Self::Number(number) => Some(number),
            Self::Text(text) => Some(XxHash3_64::oneshot(text.as_bytes())),
            Self::Bytes(bytes) => Some(XxHash3_64::oneshot(bytes)),
            Self::Other => None,
        }
    }
}

impl<'de> Deserialize<'de> for Scalar<'de> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(Self::Other)
    }
}

impl<'de> Visitor<'de> for Scalar<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value")
    }

    fn visit_u64<E>(self, number: u64) -> Result<Self, E> {
        Ok(Self::Number(number))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Self, E> {
        Ok(Self::Number(number.cast_unsigned()))
    }

    fn visit_borrowed_str<E>(self, text: &'de str) -> Result<Self, E> {
        Ok(Self::Text(text))
    }

    fn visit_borrowed_bytes<E>(self, bytes: &'de [u8]) -> Result<Self, E> {
        Ok(Self::Bytes(bytes))
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(Self::Other)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Self, E> {
        Ok(Self::Other)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Self, E> {
        Ok(Self::Other)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self, A::Error> {
        IgnoredAny.visit_seq(list).map(|_| Self::Other)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self, A::Error> {
        IgnoredAny.visit_map(map).map(|_| Self::Other)
    }
}
