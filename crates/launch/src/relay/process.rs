//! The relay's process. Its first thread takes requests on standard input, and never waits for a reader.

use std::fs::File;
use std::io::{self, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use api::base::signals::RELAYED;
use nix::sys::signal::{SigSet, Signal};
use rustix::io::retry_on_intr;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::carrier::{Carrier, CarrierTask};
use super::wire::{LONGEST_REQUEST, MOST_DESCRIPTORS, Request, Sink};

/// So many descriptors are kept free, for answers and for long lines.
const SPARE_DESCRIPTORS: u64 = 16;

/// `None` when nobody is left to ask.
fn receive(text: &mut [u8]) -> io::Result<Option<(Request, Vec<File>)>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
    let mut extras = RecvAncillaryBuffer::new(&mut space);
    let mut read = || {
        recvmsg(
            rustix::stdio::stdin(),
            &mut [IoSliceMut::new(text)],
            &mut extras,
            RecvFlags::empty(),
        )
    };
    let length = retry_on_intr(&mut read)?.bytes;
    let files = extras.drain().flat_map(|extra| match extra {
        RecvAncillaryMessage::ScmRights(all) => all.map(File::from).collect(),
        _ => Vec::new(),
    });
    (length > 0)
        .then(|| Ok((serde_json::from_slice(&text[..length])?, files.collect())))
        .transpose()
}

fn serve(mut carriers: [Carrier; 2]) -> io::Result<()> {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let mut text = vec![0; LONGEST_REQUEST];
    while let Some((request, files)) = receive(&mut text)? {
        // Descriptors are handed out lowest first, so their numbers say how many are in use.
        let is_short =
            files.iter().any(|file| file.as_raw_fd() as u64 + SPARE_DESCRIPTORS >= limit);
        let mut files = files.into_iter();
        let Some(mut answer) = files.next() else { continue };
        match request {
            Request::Open { routes, logs, .. }
                if is_short || files.len() < routes.len() << u8::from(logs) =>
            {
                _ = answer.write_all(libc::EMFILE.to_string().as_bytes())
            }
            Request::Open { owner, routes, logs } => {
                for route in routes {
                    let Some(from) = files.next() else { break };
                    let log = logs.then(|| files.next()).flatten();
                    carriers[route.sink as usize].send(CarrierTask::Open {
                        owner,
                        route,
                        from,
                        log,
                    });
                }
                _ = answer.write_all(b"0");
            }
            Request::Advance { owner, front } => carriers
                .iter_mut()
                .for_each(|carrier| carrier.send(CarrierTask::Advance { owner, front })),
            Request::Drain { owner } => {
                let answer = Arc::new(answer);
                carriers.iter_mut().for_each(|carrier| {
                    carrier.send(CarrierTask::Drain { owner, answer: answer.clone() })
                });
            }
        }
    }
    Ok(())
}

pub fn main() -> anyhow::Result<()> {
    RELAYED
        .into_iter()
        .chain([Signal::SIGTTOU, Signal::SIGXFSZ])
        .collect::<SigSet>()
        .thread_block()?;
    // It holds up to four descriptors for each running job.
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
    let ((out, out_thread), (err, err_thread)) =
        (Carrier::spawn(Sink::Stdout)?, Carrier::spawn(Sink::Stderr)?);
    let served = serve([out, err]);
    for thread in [out_thread, err_thread] {
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    }
    Ok(served?)
}
