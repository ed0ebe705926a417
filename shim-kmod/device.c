// SPDX-License-Identifier: GPL-2.0-only OR MIT
/* The module and its device: sessions, and the copying of requests. */

#include <linux/capability.h>
#include <linux/fs.h>
#include <linux/miscdevice.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/slab.h>
#include <linux/uaccess.h>
#include <linux/vmalloc.h>
#include <asm/tsc.h>

#include "session.h"

union request {
	struct cons_info info;
	struct cons_member member;
	struct cons_members members;
	struct cons_usage usage;
	struct cons_switch gang;
	struct cons_rings rings;
	struct cons_trace trace;
	struct cons_control control;
	struct cons_sanitise sanitise;
};

static int cons_open(struct inode *inode, struct file *file)
{
	struct cons_session *s;

	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;
	s = kzalloc(sizeof(*s), GFP_KERNEL);
	if (!s)
		return -ENOMEM;
	s->cpu = alloc_percpu(struct cons_cpu);
	if (!s->cpu) {
		kfree(s);
		return -ENOMEM;
	}
	mutex_init(&s->mutex);
	mutex_init(&s->gate);
	INIT_LIST_HEAD(&s->members);
	INIT_DELAYED_WORK(&s->lease, cons_lapse);
	xa_init(&s->traces);
	file->private_data = s;
	return 0;
}

/* A mapping holds the file, so by now nothing maps the rings. */
static int cons_release(struct inode *inode, struct file *file)
{
	struct cons_session *s = file->private_data;

	cancel_delayed_work_sync(&s->lease);
	cons_leave_all(s);
	cons_end_traces(s);
	synchronize_rcu();
	vfree(s->rings);
	vfree(s->filler);
	free_percpu(s->cpu);
	kfree(s);
	return 0;
}

static int serve(struct cons_session *s, unsigned int cmd, union request *req)
{
	switch (cmd) {
	case CONS_INFO:
		req->info = (struct cons_info){
			.version = CONS_VERSION,
			.cpus = nr_cpu_ids,
			.tsc_khz = tsc_khz,
			.members = cons_members_count(),
			.missed = READ_ONCE(s->missed),
			.lapses = READ_ONCE(s->lapses),
			.sanitised = atomic_read(&cons_sanitised),
		};
		return 0;
	case CONS_JOIN:
		return cons_join(s, &req->member);
	case CONS_LEAVE:
		return cons_leave(s, &req->member);
	case CONS_MEMBERS:
		return cons_list(s, &req->members);
	case CONS_USAGE:
		return cons_read_usage(s, &req->usage);
	case CONS_SWITCH:
		return cons_gang_switch(s, &req->gang);
	case CONS_RINGS:
		return cons_make_rings(s, &req->rings);
	case CONS_TRACE:
		return cons_begin_trace(s, &req->trace);
	case CONS_CONTROL:
		return cons_control_trace(s, &req->control);
	case CONS_SANITISE:
		return cons_sanitise(s, &req->sanitise);
	}
	return -ENOTTY;
}

static long cons_ioctl(struct file *file, unsigned int cmd, unsigned long arg)
{
	struct cons_session *s = file->private_data;
	void __user *user = (void __user *)arg;
	size_t size = _IOC_SIZE(cmd);
	union request req;
	int err;

	if (_IOC_TYPE(cmd) != _IOC_TYPE(CONS_INFO) || size > sizeof(req))
		return -ENOTTY;
	memset(&req, 0, sizeof(req));
	if (cmd & IOC_IN && copy_from_user(&req, user, size))
		return -EFAULT;
	mutex_lock(&s->mutex);
	err = serve(s, cmd, &req);
	mutex_unlock(&s->mutex);
	if (!err && cmd & IOC_OUT && copy_to_user(user, &req, size))
		return -EFAULT;
	return err;
}

/* Without the mutex, which a request may hold while it faults on this mm. */
static int cons_mmap(struct file *file, struct vm_area_struct *vma)
{
	struct cons_session *s = file->private_data;
	void *rings = READ_ONCE(s->rings);

	if (!rings)
		return -ENXIO;
	if (!(vma->vm_flags & VM_SHARED))
		return -EINVAL;
	return remap_vmalloc_range(vma, rings, vma->vm_pgoff);
}

static const struct file_operations operations = {
	.owner = THIS_MODULE,
	.open = cons_open,
	.release = cons_release,
	.unlocked_ioctl = cons_ioctl,
	.mmap = cons_mmap,
};

static struct miscdevice misc = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "consolidator",
	.fops = &operations,
	.mode = 0600,
};

static int __init cons_init(void)
{
	int err = cons_members_init();

	if (err)
		return err;
	err = cons_hooks_init();
	if (!err) {
		err = misc_register(&misc);
		if (err)
			cons_hooks_exit();
	}
	if (err)
		cons_members_exit();
	return err;
}

static void __exit cons_exit(void)
{
	misc_deregister(&misc);
	cons_hooks_exit();
	cons_members_exit();
}

module_init(cons_init);
module_exit(cons_exit);
MODULE_DESCRIPTION("Scheduler hooks, a leased gang switch and store tracing for consolidator");
MODULE_LICENSE("Dual MIT/GPL");
