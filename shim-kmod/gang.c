// SPDX-License-Identifier: GPL-2.0-only OR MIT
/* The gang switch, and the lease that it is held on. */

#include <linux/delay.h>
#include <linux/slab.h>
#include <linux/string.h>

#include "session.h"

/* How long one switch waits, in all, for parents to stop. */
#define PATIENCE_MS 15

static bool is_stopped(struct signal_struct *signal)
{
	return READ_ONCE(signal->flags) & SIGNAL_STOP_STOPPED;
}

static bool is_pending(struct signal_struct *signal, int sig)
{
	return sigismember(&signal->shared_pending.signal, sig);
}

/* Under cons_lock a member's signal_struct is there: its exit waits for us. */
void cons_stop(struct cons_process *m)
{
	if (is_stopped(m->signal) || is_pending(m->signal, SIGSTOP)) {
		m->hold = CONS_THEIRS;
		return;
	}
	m->hold = CONS_HELD;
	kill_pid(m->pid, SIGSTOP, 1);
}

void cons_resume(struct cons_process *m)
{
	bool held = m->hold == CONS_HELD, suspended;

	m->hold = CONS_FREE;
	/*
	 * A stop signal sent to a stopped process stays pending, and SIGCONT
	 * would discard it. It is someone else's, and must still take effect.
	 */
	if (!held || (is_stopped(m->signal) && is_pending(m->signal, SIGSTOP)))
		return;
	suspended = is_pending(m->signal, SIGTSTP);
	kill_pid(m->pid, SIGCONT, 1);
	if (suspended)
		kill_pid(m->pid, SIGTSTP, 1);
}

/* A parent that still runs when its child stops may see that, and act on it. */
static bool parent_stirs(struct cons_process *m)
{
	struct task_struct *task = pid_task(m->pid, PIDTYPE_TGID);
	struct cons_process *above;

	if (!task)
		return false;
	task = rcu_dereference(task->real_parent);
	above = cons_find(task);
	if (!above || above->hold != CONS_HELD)
		return above && above->hold == CONS_DUE;
	return !is_stopped(above->signal) &&
	       !(READ_ONCE(task->__state) & TASK_UNINTERRUPTIBLE);
}

/* Returns whether any is still due. */
static bool stop_due(struct cons_session *s, bool patient)
{
	struct cons_process *m;
	bool left = false;

	rcu_read_lock();
	spin_lock(&cons_lock);
	list_for_each_entry(m, &s->members, list) {
		if (m->hold != CONS_DUE)
			continue;
		if (patient && parent_stirs(m))
			left = true;
		else
			cons_stop(m);
	}
	spin_unlock(&cons_lock);
	rcu_read_unlock();
	return left;
}

static void mark_due(struct cons_session *s, const unsigned long *groups,
		     const s32 *spared, u32 nr_spared)
{
	struct cons_process *m;
	struct task_struct *task;

	rcu_read_lock();
	spin_lock(&cons_lock);
	list_for_each_entry(m, &s->members, list)
		if (test_bit(m->group, groups) && m->signal != current->signal)
			m->hold = CONS_DUE;
	while (nr_spared--) {
		task = pid_task(find_vpid(spared[nr_spared]), PIDTYPE_TGID);
		m = task ? cons_find(task) : NULL;
		if (m && m->session == s && m->hold == CONS_DUE)
			m->hold = CONS_FREE;
	}
	spin_unlock(&cons_lock);
	rcu_read_unlock();
}

static void resume_unpaused(struct cons_session *s)
{
	struct cons_process *m;

	spin_lock(&cons_lock);
	list_for_each_entry_reverse(m, &s->members, list)
		if (!test_bit(m->group, s->paused))
			cons_resume(m);
	spin_unlock(&cons_lock);
}

int cons_gang_switch(struct cons_session *s, const struct cons_switch *req)
{
	unsigned long deadline = jiffies + msecs_to_jiffies(PATIENCE_MS);
	DECLARE_BITMAP(wanted, CONS_GROUPS);
	DECLARE_BITMAP(fresh, CONS_GROUPS);
	s32 *spared;

	bitmap_from_arr64(wanted, req->paused, CONS_GROUPS);
	if (req->nr_spared > CONS_MAX_PIDS || !req->lease_ms || req->lease_ms > S32_MAX)
		return -EINVAL;
	spared = vmemdup_user(u64_to_user_ptr(req->spared), req->nr_spared * sizeof(*spared));
	if (IS_ERR(spared))
		return PTR_ERR(spared);
	mutex_lock(&s->gate);
	if (bitmap_andnot(fresh, wanted, s->paused, CONS_GROUPS)) {
		mark_due(s, fresh, spared, req->nr_spared);
		while (stop_due(s, time_before(jiffies, deadline)))
			usleep_range(50, 100);
	}
	if (!bitmap_equal(s->paused, wanted, CONS_GROUPS)) {
		bitmap_copy(s->paused, wanted, CONS_GROUPS);
		resume_unpaused(s);
	}
	s->expires = jiffies + msecs_to_jiffies(req->lease_ms);
	mod_delayed_work(system_highpri_wq, &s->lease, msecs_to_jiffies(req->lease_ms));
	mutex_unlock(&s->gate);
	kvfree(spared);
	return 0;
}

void cons_lapse(struct work_struct *work)
{
	struct cons_session *s = container_of(work, struct cons_session, lease.work);

	mutex_lock(&s->gate);
	/* It may have been renewed while we waited for the mutex. */
	if (time_after_eq(jiffies, s->expires) && !bitmap_empty(s->paused, CONS_GROUPS)) {
		bitmap_zero(s->paused, CONS_GROUPS);
		resume_unpaused(s);
		s->lapses++;
	}
	mutex_unlock(&s->gate);
}
