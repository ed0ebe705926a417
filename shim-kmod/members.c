// SPDX-License-Identifier: GPL-2.0-only OR MIT
/* Which process is in which group, from its fork to its last thread's exit. */

#include <linux/hashtable.h>
#include <linux/sched/task.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "session.h"

DEFINE_SPINLOCK(cons_lock);
static DEFINE_HASHTABLE(table, 12);
static struct kmem_cache *cache;
static u32 count;

int cons_members_init(void)
{
	/* A cache of its own, so that the kernel reports a leak at unload. */
	cache = KMEM_CACHE(cons_process, 0);
	return cache ? 0 : -ENOMEM;
}

void cons_members_exit(void)
{
	rcu_barrier();
	kmem_cache_destroy(cache);
}

u32 cons_members_count(void)
{
	return READ_ONCE(count);
}

/* Call under RCU or cons_lock. */
struct cons_process *cons_find(struct task_struct *task)
{
	struct cons_process *m;

	hash_for_each_possible_rcu(table, m, hash, (unsigned long)task->signal,
				   lockdep_is_held(&cons_lock))
		if (m->signal == task->signal)
			return m;
	return NULL;
}

static struct cons_process *add(struct cons_session *s, u32 group,
				struct task_struct *task)
{
	struct cons_process *m;

	m = kmem_cache_zalloc(cache, GFP_ATOMIC | __GFP_NOWARN);
	if (!m)
		return NULL;
	m->signal = task->signal;
	m->session = s;
	m->group = group;
	m->pid = get_task_pid(task, PIDTYPE_TGID);
	list_add_tail(&m->list, &s->members);
	hash_add_rcu(table, &m->hash, (unsigned long)m->signal);
	WRITE_ONCE(count, count + 1);
	return m;
}

static void free_member(struct rcu_head *rcu)
{
	kmem_cache_free(cache, container_of(rcu, struct cons_process, rcu));
}

static void drop(struct cons_process *m)
{
	cons_resume(m);
	hash_del_rcu(&m->hash);
	list_del(&m->list);
	put_pid(m->pid);
	WRITE_ONCE(count, count - 1);
	call_rcu(&m->rcu, free_member);
}

/* The child has not run yet. */
void cons_forked(struct task_struct *parent, struct task_struct *child)
{
	struct cons_process *above, *m;

	if (child->signal == parent->signal || !cons_find(parent))
		return;
	spin_lock(&cons_lock);
	above = cons_find(parent);
	if (above && !cons_find(child)) {
		m = add(above->session, above->group, child);
		if (!m)
			above->session->missed++;
		else if (above->hold == CONS_DUE)
			m->hold = CONS_DUE;
		else if (above->hold == CONS_HELD)
			cons_stop(m);
	}
	spin_unlock(&cons_lock);
}

/* The thread has already been taken off its process's live count. */
void cons_exiting(struct task_struct *task)
{
	struct cons_process *m;

	if (atomic_read(&task->signal->live) || !cons_find(task))
		return;
	spin_lock(&cons_lock);
	m = cons_find(task);
	if (m)
		drop(m);
	spin_unlock(&cons_lock);
}

static int join(struct cons_session *s, u32 group, struct task_struct *task)
{
	struct cons_process *m = cons_find(task);

	if (is_global_init(task) || task->flags & PF_KTHREAD)
		return -EPERM;
	if (m)
		return m->session == s && m->group == group ? 0 : -EBUSY;
	m = add(s, group, task);
	if (!m)
		return -ENOMEM;
	/*
	 * Pairs with the decrement in do_exit(): either cons_exiting() finds
	 * the member, or we find that the process has ended.
	 */
	smp_mb();
	if (atomic_read(&task->signal->live))
		return 0;
	drop(m);
	return -ESRCH;
}

int cons_join(struct cons_session *s, const struct cons_member *req)
{
	struct task_struct *task;
	int err = -ESRCH;

	if (req->group >= CONS_GROUPS || req->pid <= 0)
		return -EINVAL;
	rcu_read_lock();
	spin_lock(&cons_lock);
	task = pid_task(find_vpid(req->pid), PIDTYPE_TGID);
	if (task)
		err = join(s, req->group, task);
	spin_unlock(&cons_lock);
	rcu_read_unlock();
	cons_resync();
	return err;
}

/* Children first, so that no parent runs while it could see them stopped. */
static void leave(struct cons_session *s, const struct cons_member *req)
{
	struct cons_process *m, *next;

	spin_lock(&cons_lock);
	list_for_each_entry_safe_reverse(m, next, &s->members, list)
		if (!req || (m->group == req->group &&
			     (!req->pid || req->pid == pid_vnr(m->pid))))
			drop(m);
	spin_unlock(&cons_lock);
	cons_resync();
}

int cons_leave(struct cons_session *s, const struct cons_member *req)
{
	if (req->group >= CONS_GROUPS || req->pid < 0)
		return -EINVAL;
	leave(s, req);
	return 0;
}

void cons_leave_all(struct cons_session *s)
{
	leave(s, NULL);
}

int cons_list(struct cons_session *s, struct cons_members *req)
{
	struct cons_process *m;
	u32 room = req->count;
	s32 *pids;
	int err = 0;

	if (req->group >= CONS_GROUPS || room > CONS_MAX_PIDS)
		return -EINVAL;
	pids = kvcalloc(room, sizeof(*pids), GFP_KERNEL);
	if (!pids)
		return -ENOMEM;
	req->count = 0;
	spin_lock(&cons_lock);
	list_for_each_entry(m, &s->members, list)
		if (m->group == req->group && req->count++ < room)
			pids[req->count - 1] = pid_vnr(m->pid);
	spin_unlock(&cons_lock);
	if (copy_to_user(u64_to_user_ptr(req->pids), pids,
			 min(room, req->count) * sizeof(*pids)))
		err = -EFAULT;
	kvfree(pids);
	return err;
}
