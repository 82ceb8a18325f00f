"""What can be sent and received: dtypes, layouts, containers and `into=`."""
