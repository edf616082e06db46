/* The steps that a container's spec is made of. Each takes its arguments as text, and returns false
 * with the cause in errno. They are listed in the order in which a spec first needs them. */
#pragma once
#include <linux/filter.h>
#include <stdbool.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* namespaces.c */
bool die_with(char **parent);

/* files.c */
bool change_directory(char **path);
bool make_directory(char **path);
bool make_file(char **path);
bool write_file(char **path_text);
bool give_file(char **path_id);
bool make_symlink(char **target_path);
bool write_text(const char *path, const char *text);

/* descriptors.c: what the guest inherits, numbered from 3 in the order of these steps. */
bool pass(long fd);
bool pass_listener(char **name);
bool pass_tree(char **path);
bool close_all_others(void);

/* devices.c */
bool allow_only_devices(char **cgroup_devices);

/* namespaces.c. CGROUP is a directory of cgroup v2, or empty for the launcher's own cgroup. */
bool make_user_namespace(char **cgroup_map);
/* Returns only in the container's first process, which takes the remaining steps. */
bool start_first_process(char **cgroup);
bool raise_loopback(char **none);
bool set_hostname(char **name);

/* mounts.c */
bool mount_filesystem(char **kind_path_flags_options);
bool bind_mount(char **source_path);
bool bind_tree(char **source_path);
bool bind_file(char **source_path);
bool make_read_only(char **path);
bool mask(char **path_blank);
bool pivot(char **none);

/* confine.c */
bool set_limit(char **resource_soft_hard);
bool keep_capabilities(char **bits);
bool load_filter(char **path);
bool run_guest(char **path_cgroups);

/* Only a pausable container takes the steps below. */

/* confine.c */
bool keep_for_guest(char **capability);
bool load_referrals(char **path);
/* The filter that refers calls to the guest, and allows all others. */
extern struct sock_fprog referrals;

/* namespaces.c */
bool unshare_mounts(char **none);
/* Returns only in a child that has the user, network, UTS and pid namespaces of a process. */
bool enter(char **pid);

/* inject.c */
bool unshare_cgroups_of(char **pid);
bool refer_calls_of(char **pid);

/* supervise.c */
bool hold(char **pid_descriptor);
/* Returns only in a child, which takes the remaining steps. */
bool supervise(char **grace_s);
/* Its arguments are all that follow. */
bool run_the_rest(char **argv);

/* main.c: where a failure is reported. */
extern int report;
