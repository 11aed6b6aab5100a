//! What a transport may ask of the library that runs it.

/// How much a log line matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Info,
    Warning,
}

/// Transports never read the environment or print: built in, they get oxccl's settings and log.
pub trait Host: Send + Sync {
    /// The value of a variable such as `NCCL_IB_HCA`.
    fn variable(&self, name: &str) -> Option<String>;
    fn log(&self, level: Level, message: &str);

    /// A warning about a variable's value, which a job's other processes are likely to have too.
    /// Only for use while the transport is being opened.
    fn warn_of_setting(&self, message: &str) {
        self.log(Level::Warning, message);
    }
}
