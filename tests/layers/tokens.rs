//! Just enough of Rust's syntax to find paths and items.

pub fn is_word(token: &str) -> bool {
    token.starts_with(|c: char| c.is_alphabetic() || c == '_')
}

/// The length of the comment or literal that `text` starts with.
fn skipped_bytes(text: &str) -> Option<usize> {
    let through = |start: usize, end: &str| {
        text[start..].find(end).map_or(text.len(), |at| start + at + end.len())
    };
    let raw = text.strip_prefix(['b', 'c']).unwrap_or(text).strip_prefix('r').unwrap_or_default();
    let quoted = raw.trim_start_matches('#');
    match text.as_bytes() {
        [b'/', b'/', ..] => Some(through(2, "\n")),
        [b'/', b'*', ..] => Some(through(2, "*/")),
        [b'"', ..] => {
            let mut at = 1;
            while text.as_bytes()[at] != b'"' {
                at += 1 + usize::from(text.as_bytes()[at] == b'\\');
            }
            Some(at + 1)
        }
        [b'\'', b'\\', ..] => Some(through(3, "'")),
        [b'\'', ..] if text.chars().nth(2) == Some('\'') => Some(through(1, "'")),
        _ if quoted.starts_with('"') => {
            let end = format!("\"{}", &raw[..raw.len() - quoted.len()]);
            Some(through(text.len() - quoted.len() + 1, &end))
        }
        _ => None,
    }
}

/// Words, `::`, `..` and single marks, without comments and literals.
pub fn split(text: &str) -> Vec<&str> {
    let (mut rest, mut tokens) = (text.trim_start(), Vec::new());
    while let Some(first) = rest.chars().next() {
        let length = skipped_bytes(rest).unwrap_or_else(|| {
            let word = rest.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(rest.len());
            let is_pair = rest.starts_with("::") || rest.starts_with("..");
            let length = if is_pair { 2 } else { word.max(first.len_utf8()) };
            tokens.push(&rest[..length]);
            length
        });
        rest = rest[length..].trim_start();
    }
    tokens
}

/// How a token changes the depth of brackets.
pub fn nesting(token: &str) -> i32 {
    i32::from(["(", "[", "{"].contains(&token)) - i32::from([")", "]", "}"].contains(&token))
}

/// How many tokens the first item has. It ends with its `;` or its braces, or with what holds it.
pub fn item_length(tokens: &[&str]) -> usize {
    let mut depth = 0;
    for (at, token) in tokens.iter().enumerate() {
        depth += nesting(token);
        match (depth, *token) {
            (-1, _) => return at,
            (0, ";" | "}") => return at + 1,
            _ => {}
        }
    }
    tokens.len()
}
