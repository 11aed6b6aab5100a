//! Which ranks count as being on one host.

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hosts {
    /// So many hosts, each with a block of neighbouring ranks.
    Blocks(usize),
    /// The host of each rank. More ranks than this start over.
    Listed(Vec<String>),
}

impl Hosts {
    /// The name of each rank's host.
    pub fn place(&self, ranks: usize) -> Vec<String> {
        match self {
            Self::Blocks(hosts) => {
                let hosts = ranks.min(*hosts);
                (0..ranks).map(|rank| format!("host{}", rank * hosts / ranks)).collect()
            }
            Self::Listed(names) => names.iter().cycle().take(ranks).cloned().collect(),
        }
    }
}

impl FromStr for Hosts {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let names: Vec<String> = text.split(',').map(Into::into).collect();
        let is_fit = |name: &String| {
            !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c))
        };
        match text.parse() {
            Ok(count @ 1..) => Ok(Self::Blocks(count)),
            Err(_) if names.len() > 1 && names.iter().all(is_fit) => Ok(Self::Listed(names)),
            _ => Err("give a number of hosts, or each rank's host, as in a,b,a"),
        }
    }
}

impl fmt::Display for Hosts {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Blocks(count) => write!(f, "{count}"),
            Self::Listed(names) => f.write_str(&names.join(",")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_go_in_blocks_or_by_the_list() {
        let place = |hosts: &str, ranks| hosts.parse::<Hosts>().unwrap().place(ranks).join(" ");
        assert_eq!(place("2", 5), "host0 host0 host0 host1 host1");
        assert_eq!(place("4", 2), "host0 host1");
        assert_eq!(place("a,b,a", 4), "a b a a");
        assert!(["0", "a", "a,,b", "a,b c"].iter().all(|bad| bad.parse::<Hosts>().is_err()));
    }
}
