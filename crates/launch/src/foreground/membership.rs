//! A foreground job's place in a daemon, which may go and come back while the job runs.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use api::client::{Client, rivals};
use api::protocol::{Report, Request};
use host::Gate;

/// The default is a job that no daemon holds.
#[derive(Default)]
pub struct Membership {
    client: Option<Client>,
    dir: Option<PathBuf>,
    name: String,
    urgent: bool,
    may_be_stopped: bool,
}

impl Membership {
    pub fn new(mut client: Client, name: &str, urgent: bool, gate: Option<Gate>) -> Self {
        let may_be_stopped = gate.map_or_else(|| client.stops(), Gate::stops);
        let dir = Some(client.dir.clone());
        Self { dir, client: Some(client), name: name.into(), urgent, may_be_stopped }
    }

    pub fn may_be_stopped(&self) -> bool {
        self.may_be_stopped
    }

    fn is_scheduled(&self) -> bool {
        self.dir.is_some()
    }

    /// Readable once the daemon has gone.
    pub fn as_fd(&self) -> Option<BorrowedFd<'_>> {
        self.client.as_ref().map(AsFd::as_fd)
    }

    /// Its guardian may have gone with it.
    pub fn lose_daemon(&mut self) {
        self.client.take().into_iter().for_each(Client::clear_up);
    }

    /// A daemon that has been restarted has the group again.
    fn client(&mut self) -> Option<&mut Client> {
        self.client = self.client.take().or_else(|| Client::connect(self.dir.as_ref()?).ok());
        self.client.as_mut()
    }

    /// Without a daemon nothing is paused, so there is nothing to hold.
    pub fn hold(&mut self, held: bool) {
        let request = Request::Hold { names: vec![self.name.clone()], held };
        let _ = self.client().map(|client| client.ask::<()>(request));
    }

    /// Whether it is known not to be in a pause.
    pub fn is_free(&mut self) -> bool {
        let report = self.client().and_then(|client| client.ask::<Report>(Request::Status).ok());
        let Some(report) = report else { return !self.is_scheduled() };
        !report
            .status
            .groups
            .iter()
            .any(|group| group.status.name == self.name && group.status.paused)
    }

    /// For an urgent job, tells the user what is in its way.
    pub fn watch_rivals(&self) {
        self.dir.iter().filter(|_| self.urgent).for_each(|dir| rivals::watch(dir));
    }
}
