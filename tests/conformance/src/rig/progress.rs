//! Which case each thread is in, so that a failure or a hang can name it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;

/// The current case of each thread that drives ranks, by the thread's name for itself.
#[derive(Default)]
pub struct Progress(Mutex<BTreeMap<String, (String, Instant)>>);

impl Progress {
    pub fn enter(&self, driver: &str, case: String) {
        self.0.lock().insert(driver.to_owned(), (case, Instant::now()));
    }

    pub fn case_of(&self, driver: &str) -> String {
        self.0.lock().get(driver).map(|(case, _)| case.clone()).unwrap_or_default()
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }

    /// Where every thread is, if one has been in its case for longer than `deadline`.
    pub fn overdue(&self, deadline: Duration) -> Option<String> {
        let cases = self.0.lock();
        let describe = |(driver, (case, since)): (&String, &(String, Instant))| {
            format!("{driver} hung for {} s in: {case}", since.elapsed().as_secs())
        };
        let any_late = cases.values().any(|(_, since)| since.elapsed() > deadline);
        any_late.then(|| cases.iter().map(describe).collect::<Vec<_>>().join("\n"))
    }
}
