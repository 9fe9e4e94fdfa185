//! Hash slots, and names for Verdis's own keys that land in a given slot.

use std::sync::LazyLock;

use foldhash::HashMap;
use redis::cluster_routing::Slot;

pub(crate) const SLOTS: u16 = 16_384;

/// redis-rs computes a key's slot but keeps the number private.
static NUMBERS: LazyLock<HashMap<Slot, u16>> =
    LazyLock::new(|| (0..SLOTS).filter_map(|number| Some((Slot::new(number)?, number))).collect());

/// For each slot, the smallest number whose decimal digits hash to it.
static TAGS: LazyLock<Vec<u32>> = LazyLock::new(|| {
    let mut tags = vec![u32::MAX; usize::from(SLOTS)];
    let mut missing = tags.len();
    let mut candidate = 0_u32;
    while missing > 0 {
        let tag = &mut tags[usize::from(slot_of(itoa::Buffer::new().format(candidate).as_bytes()))];
        if *tag == u32::MAX {
            *tag = candidate;
            missing -= 1;
        }
        candidate += 1;
    }
    tags
});

pub(crate) fn slot_of(key: &[u8]) -> u16 {
    NUMBERS.get(&Slot::for_key(key)).copied().unwrap_or(0)
}

/// `<prefix><name>`, or `<prefix>{<tag>}:<name>` where it must live in a Cluster's `slot`.
///
/// The tag is made from the slot and not from a key, so it works for keys with odd braces.
pub(crate) fn stored_key(prefix: &str, slot: Option<u16>, name: &[u8]) -> Vec<u8> {
    let tag = slot.map(|slot| format!("{{{}}}:", TAGS[usize::from(slot % SLOTS)]));
    [prefix.as_bytes(), tag.unwrap_or_default().as_bytes(), name].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_keys_land_in_every_slot_whatever_the_name() {
        for slot in 0..SLOTS {
            assert_eq!(slot_of(&stored_key("verdis:receipt:", Some(slot), b"}{a}{")), slot);
        }
    }

    #[test]
    fn the_names_of_format_one_stay() {
        assert_eq!(stored_key("p:", None, b"id"), b"p:id");
        assert_eq!(stored_key("p:", Some(0), b"id"), b"p:{3560}:id");
    }
}
