//! PHOLD, an optimistic simulation. Threads run their objects' events as they come, and roll an
//! object back when an event arrives in its past. The result must be that of a run in order.
//!
//!     cargo run --release -p writetrace --example phold

use std::collections::BTreeSet;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Barrier, Mutex};
use std::time::Instant;

use rand::{Rng, RngExt, SeedableRng};
use rand_pcg::Pcg64;
use writetrace::{Checkpoint, Error, Region, Tracker};

const OBJECTS: usize = 16;
const THREADS: usize = 4;
const STATE: usize = 16 << 10;
/// The events that a thread runs between two agreements on what is final.
const BURST: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Event {
    time: u64,
    object: usize,
    payload: u64,
}

/// The model, which knows nothing of checkpoints: it rewrites 3 to 15 KB, and causes one event.
fn happen(event: Event, state: &mut [u8]) -> Event {
    let history =
        state.iter().step_by(512).fold(0, |sum: u64, byte| sum.rotate_left(5) ^ u64::from(*byte));
    let mut random = Pcg64::seed_from_u64(event.payload ^ history);
    let written = random.random_range(3 << 10..=15 << 10);
    let start = random.random_range(0..=STATE - written);
    random.fill_bytes(&mut state[start..start + written]);
    let (delay, object) = (random.random_range(1..1000), random.random_range(0..OBJECTS));
    Event { time: event.time + delay, object, payload: random.next_u64() }
}

fn first_events() -> impl Iterator<Item = Event> {
    (0..OBJECTS * 4).map(|n| Event { time: n as u64, object: n % OBJECTS, payload: n as u64 })
}

fn in_order(end: u64) -> Vec<Vec<u8>> {
    let (mut states, mut queue) =
        (vec![vec![0; STATE]; OBJECTS], BTreeSet::from_iter(first_events()));
    while let Some(event) = queue.pop_first().filter(|event| event.time < end) {
        queue.insert(happen(event, &mut states[event.object]));
    }
    states
}

/// An event, and whether it stands or is being taken back.
type Message = (Event, bool);

struct Object {
    region: Region,
    /// What it has run, with the state before and the event caused.
    past: Vec<(Event, Checkpoint, Event)>,
}

struct Worker {
    objects: Vec<Object>,
    queue: BTreeSet<Event>,
    inbox: Receiver<Message>,
    post: Vec<Sender<Message>>,
    /// The earliest time in a message that it has sent since the last agreement.
    sent: u64,
    undone: usize,
}

impl Worker {
    fn send(&mut self, event: Event, stands: bool) {
        self.sent = self.sent.min(event.time);
        // Past the end of the simulation, its thread may have gone.
        let _ = self.post[event.object % THREADS].send((event, stands));
    }

    fn receive(&mut self) -> Result<(), Error> {
        while let Ok((event, stands)) = self.inbox.try_recv() {
            let object = &mut self.objects[event.object / THREADS];
            let late = object.past.split_off(object.past.partition_point(|(ran, ..)| *ran < event));
            if let Some((_, before, _)) = late.first() {
                object.region.rollback(*before)?;
            }
            for (ran, _, caused) in late {
                self.queue.insert(ran);
                self.send(caused, false);
                self.undone += 1;
            }
            let _ = if stands { self.queue.insert(event) } else { self.queue.remove(&event) };
        }
        Ok(())
    }

    fn run(
        &mut self,
        end: u64,
        floors: &Mutex<Vec<u64>>,
        meeting: &Barrier,
        us: usize,
    ) -> Result<(), Error> {
        let floors = || floors.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        loop {
            for _ in 0..BURST {
                self.receive()?;
                let Some(&event) = self.queue.first().filter(|event| event.time < end) else {
                    break;
                };
                self.queue.remove(&event);
                let object = &mut self.objects[event.object / THREADS];
                let before = object.region.checkpoint()?;
                let caused = happen(event, object.region.bytes_mut());
                object.past.push((event, before, caused));
                self.send(caused, true);
            }
            meeting.wait();
            self.sent = u64::MAX;
            self.receive()?;
            floors()[us] = self.queue.first().map_or(u64::MAX, |next| next.time).min(self.sent);
            meeting.wait();
            // Nothing can arrive before this time, so older checkpoints are of no use.
            let settled = floors().iter().copied().min().unwrap_or(end);
            if settled >= end {
                return Ok(());
            }
            for Object { region, past } in &mut self.objects {
                past.drain(..past.partition_point(|(ran, ..)| ran.time < settled));
                let oldest = past.first().map(|(_, before, _)| *before).or(region.kept().last());
                oldest.into_iter().try_for_each(|id| region.prune(id))?;
            }
        }
    }
}

/// The objects' last states, and how many events were undone.
fn optimistic(end: u64, tracker: Tracker) -> Result<(Vec<Vec<u8>>, usize), Error> {
    let (post, inboxes): (Vec<_>, Vec<_>) = (0..THREADS).map(|_| channel()).unzip();
    let mut workers = Vec::new();
    for (us, inbox) in inboxes.into_iter().enumerate() {
        let object =
            |_| Ok(Object { region: Region::with(STATE, 256, tracker)?, past: Vec::new() });
        let objects = (0..OBJECTS / THREADS).map(object).collect::<Result<_, Error>>()?;
        let queue = first_events().filter(|event| event.object % THREADS == us).collect();
        workers.push(Worker { objects, queue, inbox, post: post.clone(), sent: 0, undone: 0 });
    }
    let (floors, meeting) = (&Mutex::new(vec![0; THREADS]), &Barrier::new(THREADS));
    std::thread::scope(|scope| {
        for (us, worker) in workers.iter_mut().enumerate() {
            scope.spawn(move || {
                // The others would wait for this thread for ever.
                if let Err(error) = worker.run(end, floors, meeting, us) {
                    eprintln!("{error}");
                    std::process::exit(1);
                }
            });
        }
    });
    let state = |n: usize| workers[n % THREADS].objects[n / THREADS].region.bytes().to_vec();
    Ok(((0..OBJECTS).map(state).collect(), workers.iter().map(|worker| worker.undone).sum()))
}

fn main() -> Result<(), Error> {
    let (end, began) = (200_000, Instant::now());
    let (states, undone) = optimistic(end, Tracker::Auto)?;
    println!("{:.2?}, with {undone} events undone", began.elapsed());
    assert!(states == in_order(end), "the states differ from those of a run in order");
    println!("all {OBJECTS} states match those of a run in order");
    Ok(())
}

#[test]
fn rollbacks_give_the_states_of_a_run_in_order() -> Result<(), Error> {
    for tracker in [Tracker::Auto, Tracker::Mprotect] {
        let (states, undone) = optimistic(10_000, tracker)?;
        assert!(undone > 0 && states == in_order(10_000));
    }
    Ok(())
}
