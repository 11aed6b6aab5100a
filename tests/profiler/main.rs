//! What profiler plugins, tracing tools and readers of the log see of calls through the C ABI, on
//! the host back end. The HIP stand-in's checks have streams and graphs.

mod application;
mod log;
mod plugins;
mod tracers;
