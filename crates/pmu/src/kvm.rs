//! A tiny KVM guest that only counts, for the self-test.

use std::error::Error;

use kvm_bindings::{kvm_regs, kvm_userspace_memory_region};
use kvm_ioctls::{Kvm, VcpuExit};

/// In real mode: `inc eax; dec ecx; jnz` back to the start; `hlt`.
const CODE: [u8; 7] = [0x66, 0x40, 0x66, 0x49, 0x75, 0xfa, 0xf4];
const PAGE: usize = 4096;

#[repr(align(4096))]
struct Page([u8; PAGE]);

/// Has a guest count to `steps` on this thread, and returns how far it got.
pub(crate) fn count(steps: u32) -> Result<u64, Box<dyn Error>> {
    let mut page = Box::new(Page([0; PAGE]));
    page.0[..CODE.len()].copy_from_slice(&CODE);
    let vm =
        Kvm::new().map_err(|error| format!("/dev/kvm cannot be opened: {error}"))?.create_vm()?;
    let region = kvm_userspace_memory_region {
        memory_size: PAGE as u64,
        userspace_addr: page.0.as_mut_ptr() as u64,
        ..Default::default()
    };
    // SAFETY: the page is this function's alone, and is dropped after the guest is.
    unsafe { vm.set_user_memory_region(region) }?;
    // Intel CPUs that cannot run real mode need three spare pages of the guest's for it.
    vm.set_tss_address(0xfffb_d000)?;
    let mut cpu = vm.create_vcpu(0)?;
    let mut segments = cpu.get_sregs()?;
    (segments.cs.base, segments.cs.selector) = (0, 0);
    cpu.set_sregs(&segments)?;
    cpu.set_regs(&kvm_regs { rcx: steps.into(), rflags: 2, ..Default::default() })?;
    match cpu.run()? {
        VcpuExit::Hlt => Ok(cpu.get_regs()?.rax),
        exit => Err(format!("the guest stopped with {exit:?}").into()),
    }
}
