/* SPDX-License-Identifier: GPL-2.0-only OR MIT */
/* What the parts of the module share. */
#ifndef CONSOLIDATOR_SESSION_H
#define CONSOLIDATOR_SESSION_H

#include <linux/mutex.h>
#include <linux/sched/signal.h>
#include <linux/workqueue.h>
#include <linux/xarray.h>

#include "consolidator.h"

#if !defined(CONFIG_X86_64) || defined(CONFIG_PREEMPT_RT)
#error "the shim is for x86-64 kernels without PREEMPT_RT"
#endif

/* A session's state on one CPU. Only that CPU writes it. */
struct cons_cpu {
	u64 head;		/* the ring's own copy may be overwritten */
	bool writing;
	struct {
		u64 run_ns, switches, preemptions;
	} groups[CONS_GROUPS];
};

struct cons_session {
	struct mutex mutex;	/* one request at a time */
	struct cons_cpu __percpu *cpu;
	struct list_head members;	/* oldest first, under cons_lock */
	u32 missed;

	struct mutex gate;	/* never held while user memory is touched */
	DECLARE_BITMAP(paused, CONS_GROUPS);
	struct delayed_work lease;
	unsigned long expires;
	u32 lapses;

	void *rings;
	u32 records;
	struct xarray traces;	/* perf events, by thread id */
	u32 nr_traces;

	u8 *filler;		/* what the sanitiser writes to */
	u32 filler_bytes;
};

enum cons_hold {
	CONS_FREE,
	CONS_DUE,		/* to be stopped once its parent is */
	CONS_HELD,
	CONS_THEIRS,		/* someone else had stopped it */
};

/* A process. Its signal_struct is what all its threads have in common. */
struct cons_process {
	struct hlist_node hash;
	struct signal_struct *signal;
	struct cons_session *session;
	u32 group;
	enum cons_hold hold;
	struct pid *pid;
	struct list_head list;
	struct rcu_head rcu;
};

/* Guards who is a member, and their holds. Interrupts never take it. */
extern spinlock_t cons_lock;

/* members.c */
int cons_members_init(void);
void cons_members_exit(void);
u32 cons_members_count(void);
struct cons_process *cons_find(struct task_struct *task);
void cons_forked(struct task_struct *parent, struct task_struct *child);
void cons_exiting(struct task_struct *task);
int cons_join(struct cons_session *s, const struct cons_member *req);
int cons_leave(struct cons_session *s, const struct cons_member *req);
void cons_leave_all(struct cons_session *s);
int cons_list(struct cons_session *s, struct cons_members *req);

/* hooks.c */
int cons_hooks_init(void);
void cons_hooks_exit(void);
void cons_resync(void);
int cons_read_usage(struct cons_session *s, struct cons_usage *req);

/* gang.c */
void cons_stop(struct cons_process *m);
void cons_resume(struct cons_process *m);
int cons_gang_switch(struct cons_session *s, const struct cons_switch *req);
void cons_lapse(struct work_struct *work);

/* rings.c */
int cons_make_rings(struct cons_session *s, const struct cons_rings *req);
void cons_emit(struct cons_session *s, struct cons_record record);

/* sanitise.c */
extern atomic_t cons_sanitised;
int cons_sanitise(struct cons_session *s, const struct cons_sanitise *req);

/* stores.c */
int cons_begin_trace(struct cons_session *s, const struct cons_trace *req);
int cons_control_trace(struct cons_session *s, struct cons_control *req);
void cons_end_traces(struct cons_session *s);

#endif
