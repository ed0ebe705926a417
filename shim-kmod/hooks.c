// SPDX-License-Identifier: GPL-2.0-only OR MIT
/* The probes on the scheduler's tracepoints, and the accounts that they keep. */

#include <linux/sched/clock.h>
#include <linux/tracepoint.h>
#include <trace/events/sched.h>

#include "session.h"

/*
 * The member that this CPU is running, if any. Remembering it saves a lookup,
 * and covers a process's last stretch, when it is a member no more.
 */
struct running {
	struct cons_session *session;
	u32 group;
	u64 since;
};

static DEFINE_PER_CPU(struct running, running);

/* Call with interrupts off. */
static void charge(struct running *was, struct cons_process *m)
{
	u64 now = local_clock();

	if (was->session)
		this_cpu_ptr(was->session->cpu)->groups[was->group].run_ns +=
			now - was->since;
	*was = (struct running){ m ? m->session : NULL, m ? m->group : 0, now };
}

static void record(struct running *r, u32 kind, struct task_struct *task)
{
	cons_emit(r->session, (struct cons_record){
		.kind = kind, .group = r->group, .tid = task->pid });
}

static void on_switch(void *unused, bool preempt, struct task_struct *prev,
		      struct task_struct *next, unsigned int prev_state)
{
	struct cons_process *m = cons_find(next);
	struct running *r = this_cpu_ptr(&running);

	if (likely(!m && !r->session))
		return;
	if (r->session) {
		struct cons_cpu *cpu = this_cpu_ptr(r->session->cpu);
		/* As __schedule() tells nivcsw from nvcsw. */
		bool forced = preempt || !prev_state;

		cpu->groups[r->group].switches++;
		cpu->groups[r->group].preemptions += forced;
		record(r, forced ? CONS_RECORD_PREEMPTED : CONS_RECORD_BLOCKED, prev);
	}
	charge(r, m);
	if (m)
		record(r, CONS_RECORD_IN, next);
}

static void on_fork(void *unused, struct task_struct *parent,
		    struct task_struct *child)
{
	rcu_read_lock();
	cons_forked(parent, child);
	rcu_read_unlock();
}

#ifdef CONS_EXIT_SAYS_LAST
static void on_task_exit(void *unused, struct task_struct *task, bool last)
#else
static void on_task_exit(void *unused, struct task_struct *task)
#endif
{
	rcu_read_lock();
	cons_exiting(task);
	rcu_read_unlock();
}

static void resync(void *unused)
{
	charge(this_cpu_ptr(&running), cons_find(current));
}

/* Brings the accounts up to date, and has every CPU see who is a member. */
void cons_resync(void)
{
	on_each_cpu(resync, NULL, true);
}

int cons_read_usage(struct cons_session *s, struct cons_usage *req)
{
	u64 group = req->group;
	int n;

	if (group >= CONS_GROUPS)
		return -EINVAL;
	cons_resync();
	*req = (struct cons_usage){ .group = group };
	for_each_possible_cpu(n) {
		struct cons_cpu *cpu = per_cpu_ptr(s->cpu, n);

		req->run_ns += READ_ONCE(cpu->groups[group].run_ns);
		req->switches += READ_ONCE(cpu->groups[group].switches);
		req->preemptions += READ_ONCE(cpu->groups[group].preemptions);
	}
	return 0;
}

/* The kernel exports none of these, so they are found by name. */
static struct hook {
	const char *name;
	void *probe;
	struct tracepoint *attached;
} hooks[] = {
	{ "sched_process_exit", on_task_exit },
	{ "sched_process_fork", on_fork },
	{ "sched_switch", on_switch },
};

static void find_tracepoint(struct tracepoint *point, void *wanted)
{
	struct hook *hook = wanted;

	if (!strcmp(point->name, hook->name))
		hook->attached = point;
}

int cons_hooks_init(void)
{
	struct hook *hook;
	int err;

	/* A kernel whose tracepoints have other arguments fails to compile. */
	check_trace_callback_type_sched_process_exit(on_task_exit);
	check_trace_callback_type_sched_process_fork(on_fork);
	check_trace_callback_type_sched_switch(on_switch);

	for (hook = hooks; hook < hooks + ARRAY_SIZE(hooks); hook++) {
		for_each_kernel_tracepoint(find_tracepoint, hook);
		err = hook->attached ?
		      tracepoint_probe_register(hook->attached, hook->probe, NULL) : -ENOENT;
		if (err) {
			hook->attached = NULL;
			cons_hooks_exit();
			return err;
		}
	}
	return 0;
}

void cons_hooks_exit(void)
{
	struct hook *hook;

	for (hook = hooks; hook < hooks + ARRAY_SIZE(hooks); hook++)
		if (hook->attached)
			tracepoint_probe_unregister(hook->attached, hook->probe, NULL);
	tracepoint_synchronize_unregister();
}
