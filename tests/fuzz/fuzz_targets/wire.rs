#![no_main]

mod seed;

use oxccl::tools::fuzz::WIRE;

libfuzzer_sys::fuzz_target!(init: seed::corpus_of(&WIRE), |bytes: &[u8]| (WIRE.run)(bytes));
