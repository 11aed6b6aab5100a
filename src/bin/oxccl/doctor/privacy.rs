//! Takes out of a report what would tell a stranger whose machine it is.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::env;
use std::net::{IpAddr, SocketAddr};

use serde_json::Value;

#[derive(Default)]
pub struct Mask {
    /// Each with its replacement. The longest come first, since one may hold another.
    words: BTreeSet<(Reverse<usize>, String, &'static str)>,
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

pub fn home() -> String {
    env::var("HOME").unwrap_or_default()
}

impl Mask {
    pub fn of_this_host() -> Self {
        let mut mask = Self::default();
        mask.add(&host_name(), &home());
        mask
    }

    pub fn add(&mut self, host: &str, home: &str) {
        let words = [(host, "<host>"), (home.trim_end_matches('/'), "~")];
        self.words.extend(words.map(|(word, by)| (Reverse(word.len()), word.into(), by)));
    }

    pub fn json(&self, value: &mut Value) {
        match value {
            // Fixed words such as "host" must stay, even on a machine of that name.
            Value::String(text) if !text.chars().all(char::is_alphabetic) => {
                *text = self.text(text)
            }
            Value::Array(items) => items.iter_mut().for_each(|item| self.json(item)),
            Value::Object(fields) => fields.values_mut().for_each(|field| self.json(field)),
            _ => {}
        }
    }

    pub fn text(&self, text: &str) -> String {
        let words = self.words.iter().filter(|(_, word, _)| text.contains(word));
        let text = words.fold(text.to_owned(), |text, (_, word, by)| replace_word(&text, word, by));
        let is_apart = |character: char| !is_in_word(character) && !matches!(character, '.' | ':');
        let hide = |piece: &str| {
            let word = piece.trim_end_matches(is_apart);
            let bare = word.trim_end_matches(['.', ':']);
            let address =
                [word, bare].into_iter().find_map(|word| Some((word, kind_of_address(word)?)));
            address.map_or_else(|| piece.into(), |(word, kind)| piece.replacen(word, kind, 1))
        };
        text.split_inclusive(is_apart).map(hide).collect()
    }
}

fn is_in_word(character: char) -> bool {
    character.is_alphanumeric() || matches!(character, '-' | '_')
}

fn replace_word(text: &str, word: &str, by: &str) -> String {
    let (mut result, mut copied) = (String::new(), 0);
    for (at, _) in text.match_indices(word).filter(|_| !word.is_empty()) {
        let end = at + word.len();
        if !text[..at].ends_with(is_in_word) && !text[end..].starts_with(is_in_word) {
            result.extend([&text[copied..at], by]);
            copied = end;
        }
    }
    result + &text[copied..]
}

/// The kind stays, since it explains the choice of a GID.
fn kind_of_address(word: &str) -> Option<&'static str> {
    let address = word.parse().or_else(|_| word.parse().map(|socket: SocketAddr| socket.ip()));
    match address.ok().filter(|address| !address.is_loopback() && !address.is_unspecified())? {
        IpAddr::V4(_) => Some("<IPv4>"),
        IpAddr::V6(address) if address.is_unicast_link_local() => Some("<link-local>"),
        IpAddr::V6(_) => Some("<IPv6>"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_addresses_go_and_the_rest_stays() {
        let mut mask = Mask::default();
        mask.add("gpu7", "/home/ann/");
        assert_eq!(
            mask.text(
                "gpu7:12 at 192.0.2.7:99, 3 (fe80::1, v2) [2001:db8::]:1 /home/ann/x 192.0.2.8."
            ),
            "<host>:12 at <IPv4>, 3 (<link-local>, v2) [<IPv6>]:1 ~/x <IPv4>."
        );
        let kept =
            "gpu70 /home/anna 0000:c1:00.0 127.0.0.1 5.15.167.4-microsoft mlx5_0:1 6.4.43482";
        assert_eq!(mask.text(kept), kept);
        mask.add("gpu7.rack2.example", "/home/ann/jobs");
        assert_eq!(mask.text("gpu7.rack2.example /home/ann/jobs/x gpu7"), "<host> ~/x <host>");
    }
}
