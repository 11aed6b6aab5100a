//! `oxccl metrics`: prints the counters of this host's jobs, or serves them over HTTP.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::process::ExitCode;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use oxccl::tools::metrics;

use crate::terminal::complain;

const EXAMPLES: &str = "\
Examples:
  oxccl metrics                          every process of yours on this host, once
  oxccl metrics --listen                 serve them at http://127.0.0.1:9745/metrics
  oxccl metrics --listen 0.0.0.0:9745    and to other hosts, with no authentication";

const MOST_CLIENTS: usize = 32;
const LONGEST_REQUEST: usize = 8192;
/// For a whole request, and for each write of the response.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct MetricsOptions {
    /// Ask only this process; may be repeated
    #[arg(long)]
    pid: Vec<u32>,
    /// Serve them over HTTP: on loopback, unless an address is given
    #[arg(long, value_name = "[ADDRESS:]PORT", value_parser = address)]
    #[arg(num_args = 0..=1, default_missing_value = "9745")]
    listen: Option<SocketAddr>,
}

fn address(text: &str) -> Result<SocketAddr> {
    let text = text.strip_prefix("localhost").unwrap_or(text);
    match text.strip_prefix(':').unwrap_or(text).parse::<u16>() {
        Ok(port) => Ok((Ipv4Addr::LOCALHOST, port).into()),
        Err(_) => text.parse().context("give a port, or an IP address and a port"),
    }
}

pub fn run(options: &MetricsOptions) -> Result<ExitCode> {
    let Some(address) = options.listen else {
        io::stdout().write_all(metrics::of_running_jobs(&options.pid)?.as_bytes())?;
        return Ok(ExitCode::SUCCESS);
    };
    let listener =
        TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    complain(format_args!("serving http://{}/metrics", listener.local_addr()?));
    let (clients, latest) = (&AtomicUsize::new(0), &Mutex::new(None::<(Instant, String)>));
    // Clients that come together share an answer, so that many do not load the job.
    let scrape = move || -> Result<String> {
        let (came, mut latest) =
            (Instant::now(), latest.lock().unwrap_or_else(PoisonError::into_inner));
        if let Some((_, text)) = latest.as_ref().filter(|(made, _)| *made >= came) {
            return Ok(text.clone());
        }
        let text = metrics::of_running_jobs(&options.pid)?;
        *latest = Some((Instant::now(), text.clone()));
        Ok(text)
    };
    thread::scope(|scope| {
        loop {
            match listener.accept() {
                Ok((client, _)) if clients.load(Relaxed) < MOST_CLIENTS => {
                    clients.fetch_add(1, Relaxed);
                    let work = move || {
                        _ = serve(client, scrape);
                        clients.fetch_sub(1, Relaxed);
                    };
                    if thread::Builder::new().spawn_scoped(scope, work).is_err() {
                        clients.fetch_sub(1, Relaxed);
                    }
                }
                Ok(_) => {}
                // Such as a lack of descriptors, which may pass.
                Err(_) => thread::sleep(Duration::from_millis(100)),
            }
        }
    })
}

fn serve(mut client: TcpStream, scrape: impl FnOnce() -> Result<String>) -> io::Result<()> {
    let request = read_request(&mut client)?;
    let mut words = request.split_ascii_whitespace();
    let (method, path) = (words.next(), words.next().and_then(|it| it.split('?').next()));
    let (status, body) = match (method, path) {
        (Some("GET" | "HEAD"), Some("/metrics")) => match scrape() {
            Ok(text) => ("200 OK", text),
            Err(error) => ("500 Internal Server Error", format!("{error:#}\n")),
        },
        (Some("GET" | "HEAD"), _) => ("404 Not Found", "The metrics are at /metrics.\n".into()),
        _ => ("405 Method Not Allowed", "Use GET.\n".into()),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n",
        body.len()
    );
    client.set_write_timeout(Some(PATIENCE))?;
    client.write_all((head + if method == Some("HEAD") { "" } else { &body }).as_bytes())
}

/// Up to the empty line.
fn read_request(client: &mut TcpStream) -> io::Result<String> {
    let (deadline, mut bytes, mut length) = (Instant::now() + PATIENCE, [0; LONGEST_REQUEST], 0);
    loop {
        // No time left is an error here.
        client.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        match client.read(&mut bytes[length..])? {
            0 => return Err(io::ErrorKind::InvalidData.into()),
            more => length += more,
        }
        let text = String::from_utf8_lossy(&bytes[..length]);
        if text.contains("\r\n\r\n") || text.contains("\n\n") {
            return Ok(text.into());
        }
    }
}
