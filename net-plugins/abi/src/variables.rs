//! Reads a transport's variables. A bad value is a warning, and leaves the default.

use std::num::IntErrorKind;
use std::ops::RangeInclusive;

use crate::Host;

/// `expected` completes "it must be ...".
pub fn parsed<T>(
    host: &dyn Host,
    name: &str,
    expected: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Option<T> {
    let text = host.variable(name).filter(|text| !text.trim().is_empty())?;
    let value = parse(text.trim());
    if value.is_none() {
        host.warn_of_setting(&format!("{name}={text} is ignored: it must be {expected}"));
    }
    value
}

/// Where `range` allows -1, that stands for the default, as in NCCL.
pub fn number(host: &dyn Host, name: &str, range: RangeInclusive<i64>) -> Option<u64> {
    let expected = format!("a number from {} to {}", range.start(), range.end());
    let parse =
        |text: &str| integer(text.as_bytes())?.try_into().ok().filter(|n| range.contains(n));
    parsed(host, name, &expected, parse).and_then(|number: i64| number.try_into().ok())
}

/// For a switch that rules something out, where any value but a spelling of 0 counts.
pub fn is_on(value: &str) -> bool {
    let value = value.trim();
    let is_word = |word: &str| value.eq_ignore_ascii_case(word);
    !["", "false", "no", "off"].into_iter().any(is_word) && integer(value.as_bytes()) != Some(0)
}

/// A whole number as C writes it: decimal, `0x` hexadecimal or `0` octal. Saturates.
pub fn integer(value: &[u8]) -> Option<i128> {
    let (sign, unsigned) = match value {
        [b'-', rest @ ..] => (-1, rest),
        [b'+', rest @ ..] | rest => (1, rest),
    };
    let (radix, digits) = match unsigned {
        [b'0', b'x' | b'X', digits @ ..] => (16, digits),
        [b'0', ..] => (8, unsigned),
        _ => (10, unsigned),
    };
    if !digits.iter().all(|&digit| char::from(digit).is_digit(radix)) {
        return None;
    }
    match i128::from_str_radix(str::from_utf8(digits).ok()?, radix) {
        Err(error) if *error.kind() == IntErrorKind::PosOverflow => Some(sign * i128::MAX),
        magnitude => Some(sign * magnitude.ok()?),
    }
}
