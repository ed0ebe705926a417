/* SPDX-License-Identifier: (GPL-2.0-only WITH Linux-syscall-note) OR MIT */
/*
 * The whole interface of /dev/consolidator.
 *
 * Each open is a session with groups, rings and traces of its own. Closing it
 * resumes what it stopped and frees the rest. PIDs in requests are the
 * caller's; those in records are the first PID namespace's. Within a version,
 * requests are only added.
 */
#ifndef CONSOLIDATOR_H
#define CONSOLIDATOR_H

#include <linux/ioctl.h>
#include <linux/types.h>

#define CONS_VERSION		1
#define CONS_GROUPS		1024
#define CONS_MAX_PIDS		65536
#define CONS_MAX_RECORDS	262144
#define CONS_MAX_TRACES		4096
#define CONS_MAX_OVERWRITE	0x40000000

struct cons_info {
	__u32 version;
	__u32 cpus;		/* possible CPUs, and so rings */
	__u32 tsc_khz;		/* 0 if the kernel could not time the TSC */
	__u32 members;		/* processes followed, in all sessions */
	__u32 missed;		/* forks not followed, for want of memory */
	__u32 lapses;		/* times that this session's lease ran out */
	__u32 sanitised;	/* times that a CPU was, in all sessions */
};

/* A process is in one group of one session. Its later children are too. */
struct cons_member {
	__u32 group;
	__s32 pid;		/* to LEAVE, 0 is the whole group */
};

struct cons_members {
	__u32 group;
	__u32 count;		/* in: the room in pids; out: the members */
	__aligned_u64 pids;	/* __s32[], oldest first */
};

/* Totals since the session began, whoever was in the group. */
struct cons_usage {
	__aligned_u64 group;
	__aligned_u64 run_ns;
	__aligned_u64 switches;
	__aligned_u64 preemptions;
};

/*
 * Stops the groups that are newly in paused, parents first, and then resumes
 * those that no longer are. Unless the next switch comes within the lease,
 * every group is resumed. A stop that someone else made is left in place.
 */
struct cons_switch {
	__u32 lease_ms;
	__u32 nr_spared;
	__aligned_u64 spared;	/* __s32[]: members that go on running */
	__aligned_u64 paused[CONS_GROUPS / 64];
};

/*
 * After CONS_RINGS, the device maps one ring for each possible CPU, end to
 * end: this header, padded to CONS_HEADER_BYTES, and then the records. Record
 * n lies at n % records. A full ring drops new records.
 */
#define CONS_HEADER_BYTES	4096

struct cons_rings {
	__u32 records;		/* in each: a power of two, from 128 */
};

struct cons_header {
	__aligned_u64 head;	/* records written */
	__aligned_u64 lost;
	__aligned_u64 unused[6];
	__aligned_u64 tail;	/* records read: the reader's to write */
};

#define CONS_RECORD_IN		1
#define CONS_RECORD_BLOCKED	2
#define CONS_RECORD_PREEMPTED	3
#define CONS_RECORD_STORE	4

struct cons_record {
	__aligned_u64 tsc;
	__aligned_u64 base;	/* of a store */
	__u32 size;		/* of a store: no less than was written */
	__u32 kind;
	__u32 group;		/* of a switch */
	__s32 tid;
};

#define CONS_SOURCE_PEBS	1	/* config: a raw event of the core PMU */
#define CONS_SOURCE_FAULTS	2	/* config: 0 */
#define CONS_SOURCE_WATCH	3	/* config: the address of a 64-bit word */

/* Records every period'th event of one thread. It is off at first. */
struct cons_trace {
	__s32 tid;
	__u32 source;
	__aligned_u64 config;
	__aligned_u64 period;
};

#define CONS_TRACE_OFF		0
#define CONS_TRACE_ON		1
#define CONS_TRACE_COUNT	2
#define CONS_TRACE_END		3

struct cons_control {
	__s32 tid;
	__u32 action;
	__aligned_u64 events;	/* out, for COUNT and END: recorded or not */
};

/*
 * Clears the branch predictor of the caller's CPU, which must be this one,
 * writes its caches back and invalidates them, and then writes to so many bytes
 * of its own, which fill the caller's cache ways.
 */
struct cons_sanitise {
	__u32 cpu;
	__u32 bytes;
};

#define CONS_INFO	_IOR(0xc9, 0, struct cons_info)
#define CONS_JOIN	_IOW(0xc9, 1, struct cons_member)
#define CONS_LEAVE	_IOW(0xc9, 2, struct cons_member)
#define CONS_MEMBERS	_IOWR(0xc9, 3, struct cons_members)
#define CONS_USAGE	_IOWR(0xc9, 4, struct cons_usage)
#define CONS_SWITCH	_IOW(0xc9, 5, struct cons_switch)
#define CONS_RINGS	_IOW(0xc9, 6, struct cons_rings)
#define CONS_TRACE	_IOW(0xc9, 7, struct cons_trace)
#define CONS_CONTROL	_IOWR(0xc9, 8, struct cons_control)
#define CONS_SANITISE	_IOW(0xc9, 9, struct cons_sanitise)

#endif
