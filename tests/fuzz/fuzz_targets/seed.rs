//! Starts a corpus.

use std::path::Path;

/// Writes the target's well-formed inputs where cargo-fuzz keeps its corpus.
pub fn corpus_of(target: &oxccl::tools::fuzz::Target) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target.name);
    std::fs::create_dir_all(&folder).expect("a folder for the corpus");
    for (index, seed) in (target.seeds)().iter().enumerate() {
        std::fs::write(folder.join(format!("seed-{index}")), seed).expect("a seed file");
    }
}
