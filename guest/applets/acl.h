/* POSIX ACLs, as the kernel keeps them in extended attributes: a version, then the entries. */
#pragma once
#include <stdint.h>

#define ACCESS_ACL "system.posix_acl_access"
#define DEFAULT_ACL "system.posix_acl_default"
#define ACL_VERSION 2

/* In the order that the kernel demands. */
enum acl_tag {
    ACL_OWNER = 1,
    ACL_USER = 2,
    ACL_OWNING_GROUP = 4,
    ACL_GROUP = 8,
    ACL_MASK = 16,
    ACL_OTHERS = 32,
};
enum acl_permission { ACL_EXECUTE = 1, ACL_WRITE = 2, ACL_READ = 4 };

struct acl_entry {
    uint16_t tag, permissions;
    uint32_t id;
};
