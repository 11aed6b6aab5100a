//! `NCCL_CTA_POLICY`, of which only the zero policy changes anything.

use oxccl_net::variables::integer;

use super::grammar::{Grammar, Reading, items, look_up};

const ZERO: i128 = 2;
const POLICIES: [(&str, i128); 3] = [("DEFAULT", 0), ("EFFICIENCY", 1), ("ZERO", ZERO)];

/// Whether the value asks for no blocks.
pub(super) fn cta_policy() -> Grammar<bool> {
    Grammar::new("0 to 3, or DEFAULT, EFFICIENCY and ZERO joined by bars", |value| {
        let add = |all, name| Some(all | look_up(&POLICIES, name)?);
        match integer(value).or_else(|| items(value, b'|').try_fold(0, add)) {
            Some(1) => {
                Reading::Caveat(false, "acts as DEFAULT; NCCL_MAX_CTAS limits the blocks".into())
            }
            Some(flags @ 0..=3) => Reading::Valid(flags & ZERO != 0),
            Some(_) => Reading::Ignored,
            None => Reading::Invalid,
        }
    })
}
