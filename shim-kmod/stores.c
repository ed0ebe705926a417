// SPDX-License-Identifier: GPL-2.0-only OR MIT
/* Store tracing: a perf event on each chosen thread, whose samples become records. */

#include <linux/hw_breakpoint.h>
#include <linux/perf_event.h>
#include <linux/sched/task.h>

#include "session.h"

/* PEBS does not say how wide a store was. None is wider than this. */
#define WIDEST_STORE 64

static void on_sample(struct perf_event *event, struct perf_sample_data *data,
		      struct pt_regs *regs)
{
	struct cons_record record = { .kind = CONS_RECORD_STORE, .tid = current->pid };

	if (!(data->sample_flags & PERF_SAMPLE_ADDR) || !data->addr)
		return;
	record.base = data->addr;
	record.size = WIDEST_STORE;
	if (event->attr.type == PERF_TYPE_SOFTWARE) {
		record.base &= PAGE_MASK;
		record.size = PAGE_SIZE;
	} else if (event->attr.type == PERF_TYPE_BREAKPOINT) {
		record.size = event->attr.bp_len;
	}
	cons_emit(event->overflow_handler_context, record);
}

static int describe(struct perf_event_attr *attr, const struct cons_trace *req)
{
	*attr = (struct perf_event_attr){
		.size = sizeof(*attr),
		.sample_period = req->period,
		.sample_type = PERF_SAMPLE_ADDR,
		/* Without this, PEBS batches samples past our handler. */
		.wakeup_events = 1,
		.disabled = 1,
		.exclude_kernel = 1,
		.exclude_hv = 1,
	};
	if (req->tid <= 0 || !req->period || req->period > S32_MAX)
		return -EINVAL;
	switch (req->source) {
	case CONS_SOURCE_PEBS:
		attr->type = PERF_TYPE_RAW;
		attr->config = req->config;
		attr->precise_ip = 2;
		return 0;
	case CONS_SOURCE_FAULTS:
		attr->type = PERF_TYPE_SOFTWARE;
		attr->config = PERF_COUNT_SW_PAGE_FAULTS;
		return req->config ? -EINVAL : 0;
	case CONS_SOURCE_WATCH:
		attr->type = PERF_TYPE_BREAKPOINT;
		attr->bp_type = HW_BREAKPOINT_W;
		attr->bp_addr = req->config;
		attr->bp_len = HW_BREAKPOINT_LEN_8;
		return 0;
	}
	return -EINVAL;
}

int cons_begin_trace(struct cons_session *s, const struct cons_trace *req)
{
	struct perf_event_attr attr;
	struct perf_event *event;
	struct task_struct *task;
	int err = describe(&attr, req);

	if (err)
		return err;
	if (!s->rings)
		return -ENXIO;
	if (s->nr_traces >= CONS_MAX_TRACES)
		return -ENOSPC;
	rcu_read_lock();
	task = get_pid_task(find_vpid(req->tid), PIDTYPE_PID);
	rcu_read_unlock();
	if (!task)
		return -ESRCH;
	event = perf_event_create_kernel_counter(&attr, -1, task, on_sample, s);
	put_task_struct(task);
	if (IS_ERR(event))
		return PTR_ERR(event);
	err = xa_insert(&s->traces, req->tid, event, GFP_KERNEL);
	if (err)
		perf_event_release_kernel(event);
	else
		s->nr_traces++;
	return err;
}

int cons_control_trace(struct cons_session *s, struct cons_control *req)
{
	struct perf_event *event = xa_load(&s->traces, req->tid);
	u64 enabled, running;

	if (req->action > CONS_TRACE_END)
		return -EINVAL;
	if (!event)
		return -ESRCH;
	if (req->action == CONS_TRACE_ON)
		perf_event_enable(event);
	else if (req->action == CONS_TRACE_OFF)
		perf_event_disable(event);
	else
		req->events = perf_event_read_value(event, &enabled, &running);
	if (req->action == CONS_TRACE_END) {
		perf_event_release_kernel(xa_erase(&s->traces, req->tid));
		s->nr_traces--;
	}
	return 0;
}

void cons_end_traces(struct cons_session *s)
{
	struct perf_event *event;
	unsigned long tid;

	xa_for_each(&s->traces, tid, event)
		perf_event_release_kernel(event);
	xa_destroy(&s->traces);
}
