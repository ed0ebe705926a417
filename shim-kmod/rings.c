// SPDX-License-Identifier: GPL-2.0-only OR MIT
/* One ring of records for each CPU. Writers never wait, and never wake anyone. */

#include <linux/log2.h>
#include <linux/mm.h>
#include <linux/timex.h>
#include <linux/vmalloc.h>

#include "session.h"

static size_t ring_bytes(u32 records)
{
	return CONS_HEADER_BYTES + records * sizeof(struct cons_record);
}

int cons_make_rings(struct cons_session *s, const struct cons_rings *req)
{
	void *rings;

	if (!is_power_of_2(req->records) || req->records > CONS_MAX_RECORDS ||
	    !PAGE_ALIGNED(ring_bytes(req->records)))
		return -EINVAL;
	if (s->rings)
		return -EBUSY;
	rings = vmalloc_user(nr_cpu_ids * ring_bytes(req->records));
	if (!rings)
		return -ENOMEM;
	s->records = req->records;
	/* Whoever sees the rings sees their size. */
	smp_store_release(&s->rings, rings);
	return 0;
}

/* Call with preemption off. An NMI may call it in the middle of another call. */
void cons_emit(struct cons_session *s, struct cons_record record)
{
	/* Pairs with cons_make_rings(). */
	void *ring = smp_load_acquire(&s->rings);
	struct cons_cpu *cpu = this_cpu_ptr(s->cpu);
	struct cons_header *header;
	struct cons_record *records;

	if (!ring)
		return;
	ring += smp_processor_id() * ring_bytes(s->records);
	header = ring;
	records = ring + CONS_HEADER_BYTES;
	if (READ_ONCE(cpu->writing)) {
		atomic64_inc((atomic64_t *)&header->lost);
		return;
	}
	WRITE_ONCE(cpu->writing, true);
	barrier();
	/* The reader has finished with all before tail. A wrong one harms only it. */
	if (cpu->head - smp_load_acquire(&header->tail) < s->records) {
		record.tsc = get_cycles();
		records[cpu->head++ & (s->records - 1)] = record;
		/* The record is whole before the reader learns of it. */
		smp_store_release(&header->head, cpu->head);
	} else {
		atomic64_inc((atomic64_t *)&header->lost);
	}
	barrier();
	WRITE_ONCE(cpu->writing, false);
}
