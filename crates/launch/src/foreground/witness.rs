//! Tells a signal sent to our whole process group from one sent to us alone. The kernel does not
//! say which it was, so an idle member of the group is asked whether it got the signal too.

use std::io::{Read, Write};
use std::process::{Child, Stdio};

use api::base::ourselves;
use api::base::signals::{RELAYED, Signals};
use nix::sys::signal::Signal;

/// It ends when its input closes, as it does when we end.
pub struct Witness(Child);

impl Witness {
    /// Call with the signals blocked already, so that none can end it while it starts.
    pub fn spawn() -> std::io::Result<Self> {
        ourselves("witness")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .map(Self)
    }

    /// Whether it has had this signal since it was last asked about it.
    pub fn saw(&mut self, signal: Signal) -> bool {
        let (Some(question), Some(answer)) = (&mut self.0.stdin, &mut self.0.stdout) else {
            return false;
        };
        let mut seen = [0];
        question.write_all(&[signal as u8]).and_then(|()| answer.read_exact(&mut seen)).is_ok()
            && seen == [1]
    }
}

/// The witness's process.
pub fn main() -> anyhow::Result<()> {
    let signals = Signals::catch(&RELAYED)?;
    let (mut asked, mut seen, mut answers) = ([0], 0_u64, std::io::stdout());
    while std::io::stdin().read(&mut asked)? == 1 {
        while let Some(signal) = signals.take() {
            seen |= 1 << signal as u8;
        }
        answers.write_all(&[(seen >> asked[0] & 1) as u8]).and_then(|()| answers.flush())?;
        seen &= !(1 << asked[0]);
    }
    Ok(())
}
