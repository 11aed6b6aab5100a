#![no_main]

mod seed;

use oxccl::tools::fuzz::SETTINGS;

libfuzzer_sys::fuzz_target!(init: seed::corpus_of(&SETTINGS), |bytes: &[u8]| (SETTINGS.run)(bytes));
