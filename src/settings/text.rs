//! Cleans up and shows values. They are bytes, since a path need not be UTF-8.

use std::fmt::Write;

/// White space, and the invisible characters that come with text pasted from a web page.
const BLANKS: [&str; 7] = [" ", "\t", "\r", "\n", "\u{a0}", "\u{200b}", "\u{feff}"];

const QUOTES: [(&str, &str); 4] = [("\"", "\""), ("'", "'"), ("“", "”"), ("‘", "’")];

pub(super) fn trim(mut text: &[u8]) -> &[u8] {
    while let Some(rest) = BLANKS.iter().find_map(|blank| text.strip_prefix(blank.as_bytes())) {
        text = rest;
    }
    while let Some(rest) = BLANKS.iter().find_map(|blank| text.strip_suffix(blank.as_bytes())) {
        text = rest;
    }
    text
}

/// Splits text that starts with a quotation into what is inside it and what follows.
pub(super) fn split_quoted(text: &[u8]) -> Option<(&[u8], &[u8])> {
    QUOTES.iter().find_map(|(open, close)| {
        let rest = text.strip_prefix(open.as_bytes())?;
        let end = rest.windows(close.len()).position(|window| window == close.as_bytes())?;
        Some((&rest[..end], &rest[end + close.len()..]))
    })
}

/// Drops surrounding blanks and quotes, which `docker run --env-file` and the like leave in.
pub(super) fn clean(value: &[u8]) -> &[u8] {
    let value = trim(value);
    match split_quoted(value) {
        Some((inside, [])) => trim(inside),
        _ => value,
    }
}

/// Escapes what is not UTF-8 rather than replacing it, so that different values stay different.
pub(super) fn decode(value: &[u8]) -> String {
    str::from_utf8(value).map_or_else(|_| value.escape_ascii().to_string(), Into::into)
}

/// A final `*` in a pattern stands for any ending.
pub(super) fn matches_any(patterns: &[&str], name: &str) -> bool {
    patterns.iter().any(|pattern| match pattern.strip_suffix('*') {
        Some(prefix) => name.starts_with(prefix),
        None => name == *pattern,
    })
}

/// Text fit for one line of a message: printable, and not too long.
pub(super) fn show(text: &[u8]) -> String {
    const LIMIT: usize = 256;
    let mut shown = String::new();
    for chunk in text[..text.len().min(LIMIT)].utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '"' | '\'' | '\\' => shown.push(character),
                _ => shown.extend(character.escape_debug()),
            }
        }
        let _ = write!(shown, "{}", chunk.invalid().escape_ascii());
    }
    if text.len() > LIMIT {
        shown.push_str("...");
    }
    shown
}
