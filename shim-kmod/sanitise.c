// SPDX-License-Identifier: GPL-2.0-only OR MIT
/* Clears what a tenant has left in a CPU's branch predictor and caches. */

#include <linux/sizes.h>
#include <linux/vmalloc.h>
#include <asm/msr.h>

#include "session.h"

atomic_t cons_sanitised;

/* For a CPU without IBPB: enough jumps to displace the branch targets. */
static noinline void displace_branches(void)
{
	asm volatile(".rept 8192\n jmp 1f\n .balign 8, 0xcc\n1:\n.endr");
}

int cons_sanitise(struct cons_session *s, const struct cons_sanitise *req)
{
	u32 at;

	if (req->bytes > CONS_MAX_OVERWRITE)
		return -EINVAL;
	if (req->bytes > s->filler_bytes) {
		vfree(s->filler);
		s->filler = __vmalloc(req->bytes, GFP_KERNEL | __GFP_NOWARN);
		s->filler_bytes = s->filler ? req->bytes : 0;
		if (!s->filler)
			return -ENOMEM;
	}
	if (get_cpu() != req->cpu) {
		put_cpu();
		return -EXDEV;
	}
	/* The kernel's own barrier does nothing if its mitigation is off. */
	if (boot_cpu_has(X86_FEATURE_IBPB))
		wrmsr(MSR_IA32_PRED_CMD, PRED_CMD_IBPB, 0);
	else
		displace_branches();
	wbinvd();
	put_cpu();
	for (at = 0; at < req->bytes; at += L1_CACHE_BYTES) {
		WRITE_ONCE(s->filler[at], 0);
		if (IS_ALIGNED(at, SZ_1M))
			cond_resched();
	}
	atomic_inc(&cons_sanitised);
	return 0;
}
