//! The bodies of the fuzz targets in tests/fuzz/, and well-formed inputs for them to start from.

use crate::error::ErrorKind;
use crate::settings::Settings;

pub struct Target {
    pub name: &'static str,
    /// Panics on a finding.
    pub run: fn(&[u8]),
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const WIRE: Target = Target {
    name: "wire",
    run: crate::control::fuzz::run,
    seeds: || crate::control::fuzz::seeds().expect("the seeds have an encoding"),
};

pub const SETTINGS: Target = Target { name: "settings", run: settings, seeds: settings_seeds };

fn settings(bytes: &[u8]) {
    match Settings::parse_file(bytes) {
        Ok(settings) => {
            assert!(settings.min_ctas.zip(settings.max_ctas).is_none_or(|(min, max)| min <= max));
            assert!(settings.max_ctas != Some(0) && settings.buffsize != Some(0));
            let periods = [settings.stall_warning, settings.host_timeout];
            for period in periods.into_iter().chain(settings.timeout) {
                assert!(
                    !period.is_zero() && std::time::Instant::now().checked_add(period).is_some()
                );
            }
        }
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            assert!(error.to_string().contains("CCL_"), "it names no variable: {error}");
        }
    }
}

fn settings_seeds() -> Vec<Vec<u8>> {
    let files = [
        "# a comment\nNCCL_MIN_CTAS=4\r\n NCCL_MAX_NCHANNELS = 0x10\nNCCL_BUFFSIZE=4194304\n",
        "NCCL_PROTO=^LL;allreduce:LL,Simple\nNCCL_ALGO=\"Ring,Tree;broadcast:^tree\"\n",
        "OXCCL_TIMEOUT=0.5\nOXCCL_STALL_WARNING=60\nOXCCL_HOST_TIMEOUT=99999999999999999999\n",
        "NCCL_COMM_ID=[::1]:29500\nNCCL_SOCKET_IFNAME=^=docker0,lo\nNCCL_IB_HCA=mlx5_0:1\n",
        "OXCCL_BACKEND=host\nNCCL_P2P_LEVEL=PXB\nNCCL_NET_GDR_LEVEL=3\nOXCCL_ON_ERROR=exit\n",
        "NCCL_COMM_BLOCKING=0\nOXCCL_FIRST_SEQUENCE=18446744073709551615\nNCCL_HOSTID='a b'\n",
    ];
    files.map(Vec::from).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const CASES: u64 = 10_000;

    fn mutate(bytes: &mut Vec<u8>, other: &[u8], random: &mut fastrand::Rng) {
        let at = random.usize(..=bytes.len());
        let end = (at + random.usize(..4)).min(bytes.len());
        let new = match random.u8(..6) {
            0 => Vec::new(),
            1 => vec![0xff; random.usize(..10)],
            2 => other[random.usize(..other.len())..].to_vec(),
            3 => bytes[at..end].iter().map(|byte| byte ^ 1 << random.u8(..8)).collect(),
            4 => bytes[at..end].iter().map(|_| random.u8(..)).collect(),
            _ => vec![other[random.usize(..other.len())]],
        };
        bytes.splice(at..end, new);
    }

    fn seeded_run(target: &Target) {
        let seeds = (target.seeds)();
        for case in 0..CASES {
            let mut random = fastrand::Rng::with_seed(case);
            let mut bytes = seeds[random.usize(..seeds.len())].clone();
            for _ in 0..random.usize(..5) {
                mutate(&mut bytes, &seeds[random.usize(..seeds.len())], &mut random);
            }
            let outcome = std::panic::catch_unwind(|| (target.run)(&bytes));
            assert!(outcome.is_ok(), "case {case} of {}: {}", target.name, bytes.escape_ascii());
        }
    }

    #[test]
    fn the_wire_decoder_survives_a_seeded_run() {
        seeded_run(&WIRE);
    }

    #[test]
    fn the_settings_parser_survives_a_seeded_run() {
        for seed in settings_seeds() {
            assert_ne!(Settings::parse_file(&seed).unwrap(), Settings::default());
        }
        seeded_run(&SETTINGS);
    }
}
